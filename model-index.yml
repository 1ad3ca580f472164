# Written by benchmarks/model_index.py. There are no Results or Weights: no model has been trained.
# FLOPs are multiply-accumulates, as across OpenMMLab, with the attention products counted.
# The R-CNNs' are for 1,000 proposals and 100 masks.
# Training memory is in GiB for each device, as benchmarks/training_memory.py estimates it.
Collections:
- Name: SCFormer
  Paper:
    Title: 'SCFormer: Spatial Coordination for Efficient and Robust Vision Transformers'
    URL: https://openreview.net/forum?id=QRmpkVsvqS
  README: docs/backbone.md
- Name: IFormer
  Paper:
    Title: Inception Transformer
    URL: https://arxiv.org/abs/2205.12956
  README: docs/backbone.md
Models:
- Name: agw_scformer_l_llcm
  In Collection: SCFormer
  Config: configs/agw_scformer_l_llcm.py
  Metadata:
    Parameters: 31267487
    FLOPs: 5161552192
    Training Memory (GB): 8.4
    Input Size: 224x224
- Name: agw_scformer_l_sysu
  In Collection: SCFormer
  Config: configs/agw_scformer_l_sysu.py
  Metadata:
    Parameters: 31104671
    FLOPs: 5161552192
    Training Memory (GB): 8.4
    Input Size: 224x224
- Name: agw_scformer_ml_llcm
  In Collection: SCFormer
  Config: configs/agw_scformer_ml_llcm.py
  Metadata:
    Parameters: 22885776
    FLOPs: 3445481168
    Training Memory (GB): 5.9
    Input Size: 224x224
- Name: agw_scformer_ml_sysu
  In Collection: SCFormer
  Config: configs/agw_scformer_ml_sysu.py
  Metadata:
    Parameters: 22722960
    FLOPs: 3445481168
    Training Memory (GB): 5.9
    Input Size: 224x224
- Name: cascade_maskrcnn_scformer_l_3x_coco
  In Collection: SCFormer
  Config: configs/cascade_maskrcnn_scformer_l_3x_coco.py
  Metadata:
    Parameters: 88886716
    FLOPs: 754061578880
    Training Memory (GB): 9.9
    Input Size: 800x1280
- Name: cascade_maskrcnn_scformer_m_3x_coco
  In Collection: SCFormer
  Config: configs/cascade_maskrcnn_scformer_m_3x_coco.py
  Metadata:
    Parameters: 69359202
    FLOPs: 678066771200
    Training Memory (GB): 6.5
    Input Size: 800x1280
- Name: cascade_maskrcnn_scformer_ml_3x_coco
  In Collection: SCFormer
  Config: configs/cascade_maskrcnn_scformer_ml_3x_coco.py
  Metadata:
    Parameters: 80498681
    FLOPs: 718774318720
    Training Memory (GB): 8.2
    Input Size: 800x1280
- Name: fpn_iformer_b_40k_ade20k
  In Collection: IFormer
  Config: configs/fpn_iformer_b_40k_ade20k.py
  Metadata:
    Parameters: 51662166
    FLOPs: 82059952128
    Training Memory (GB): 7.1
    Input Size: 512x512
- Name: fpn_iformer_l_40k_ade20k
  In Collection: IFormer
  Config: configs/fpn_iformer_l_40k_ade20k.py
  Metadata:
    Parameters: 90354326
    FLOPs: 110559363072
    Training Memory (GB): 8.8
    Input Size: 512x512
- Name: fpn_iformer_s_40k_ade20k
  In Collection: IFormer
  Config: configs/fpn_iformer_s_40k_ade20k.py
  Metadata:
    Parameters: 23741014
    FLOPs: 54015115264
    Training Memory (GB): 4.5
    Input Size: 512x512
- Name: fpn_scformer_l_40k_ade20k
  In Collection: SCFormer
  Config: configs/fpn_scformer_l_40k_ade20k.py
  Metadata:
    Parameters: 35150752
    FLOPs: 48500989184
    Training Memory (GB): 4.0
    Input Size: 512x512
- Name: fpn_scformer_m_40k_ade20k
  In Collection: SCFormer
  Config: configs/fpn_scformer_m_40k_ade20k.py
  Metadata:
    Parameters: 15623238
    FLOPs: 29055071872
    Training Memory (GB): 2.2
    Input Size: 512x512
- Name: fpn_scformer_ml_40k_ade20k
  In Collection: SCFormer
  Config: configs/fpn_scformer_ml_40k_ade20k.py
  Metadata:
    Parameters: 26762717
    FLOPs: 39470707136
    Training Memory (GB): 3.1
    Input Size: 512x512
- Name: fpn_scformer_s_40k_ade20k
  In Collection: SCFormer
  Config: configs/fpn_scformer_s_40k_ade20k.py
  Metadata:
    Parameters: 10557813
    FLOPs: 26568772736
    Training Memory (GB): 1.9
    Input Size: 512x512
- Name: fpn_scformer_xs_40k_ade20k
  In Collection: SCFormer
  Config: configs/fpn_scformer_xs_40k_ade20k.py
  Metadata:
    Parameters: 7742880
    FLOPs: 24153759744
    Training Memory (GB): 1.7
    Input Size: 512x512
- Name: fpn_scformer_xxs_40k_ade20k
  In Collection: SCFormer
  Config: configs/fpn_scformer_xxs_40k_ade20k.py
  Metadata:
    Parameters: 5849811
    FLOPs: 22710554496
    Training Memory (GB): 1.5
    Input Size: 512x512
- Name: iformer_b_300e_in1k
  In Collection: IFormer
  Config: configs/iformer_b_300e_in1k.py
  Metadata:
    Parameters: 47866216
    FLOPs: 9341953536
    Training Memory (GB): 10.3
    Input Size: 224x224
- Name: iformer_l_300e_in1k
  In Collection: IFormer
  Config: configs/iformer_l_300e_in1k.py
  Metadata:
    Parameters: 86637096
    FLOPs: 14004159488
    Training Memory (GB): 12.8
    Input Size: 224x224
- Name: iformer_s_300e_in1k
  In Collection: IFormer
  Config: configs/iformer_s_300e_in1k.py
  Metadata:
    Parameters: 19866344
    FLOPs: 4825828736
    Training Memory (GB): 11.9
    Input Size: 224x224
- Name: maskrcnn_iformer_b_1x_coco
  In Collection: IFormer
  Config: configs/maskrcnn_iformer_b_1x_coco.py
  Metadata:
    Parameters: 67562928
    FLOPs: 569599344640
    Training Memory (GB): 12.9
    Input Size: 800x1280
- Name: maskrcnn_iformer_l_1x_coco
  In Collection: IFormer
  Config: configs/maskrcnn_iformer_l_1x_coco.py
  Metadata:
    Parameters: 106255088
    FLOPs: 738730992640
    Training Memory (GB): 15.6
    Input Size: 800x1280
- Name: maskrcnn_iformer_s_1x_coco
  In Collection: IFormer
  Config: configs/maskrcnn_iformer_s_1x_coco.py
  Metadata:
    Parameters: 39641776
    FLOPs: 397910320640
    Training Memory (GB): 8.3
    Input Size: 800x1280
- Name: maskrcnn_scformer_l_1x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_l_1x_coco.py
  Metadata:
    Parameters: 51051514
    FLOPs: 275810570880
    Training Memory (GB): 7.1
    Input Size: 800x1280
- Name: maskrcnn_scformer_l_3x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_l_3x_coco.py
  Metadata:
    Parameters: 51051514
    FLOPs: 275810570880
    Training Memory (GB): 7.1
    Input Size: 800x1280
- Name: maskrcnn_scformer_m_1x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_m_1x_coco.py
  Metadata:
    Parameters: 31524000
    FLOPs: 199815763200
    Training Memory (GB): 3.7
    Input Size: 800x1280
- Name: maskrcnn_scformer_m_3x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_m_3x_coco.py
  Metadata:
    Parameters: 31524000
    FLOPs: 199815763200
    Training Memory (GB): 3.7
    Input Size: 800x1280
- Name: maskrcnn_scformer_ml_1x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_ml_1x_coco.py
  Metadata:
    Parameters: 42663479
    FLOPs: 240523310720
    Training Memory (GB): 5.4
    Input Size: 800x1280
- Name: maskrcnn_scformer_ml_3x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_ml_3x_coco.py
  Metadata:
    Parameters: 42663479
    FLOPs: 240523310720
    Training Memory (GB): 5.4
    Input Size: 800x1280
- Name: maskrcnn_scformer_s_1x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_s_1x_coco.py
  Metadata:
    Parameters: 26458575
    FLOPs: 190095672640
    Training Memory (GB): 3.1
    Input Size: 800x1280
- Name: maskrcnn_scformer_xs_1x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_xs_1x_coco.py
  Metadata:
    Parameters: 23643642
    FLOPs: 180657239040
    Training Memory (GB): 2.3
    Input Size: 800x1280
- Name: maskrcnn_scformer_xxs_1x_coco
  In Collection: SCFormer
  Config: configs/maskrcnn_scformer_xxs_1x_coco.py
  Metadata:
    Parameters: 21750573
    FLOPs: 175016714560
    Training Memory (GB): 2.2
    Input Size: 800x1280
- Name: retinanet_scformer_l_1x_coco
  In Collection: SCFormer
  Config: configs/retinanet_scformer_l_1x_coco.py
  Metadata:
    Parameters: 41132030
    FLOPs: 257124951680
    Training Memory (GB): 6.3
    Input Size: 800x1280
- Name: retinanet_scformer_m_1x_coco
  In Collection: SCFormer
  Config: configs/retinanet_scformer_m_1x_coco.py
  Metadata:
    Parameters: 21315748
    FLOPs: 181446682880
    Training Memory (GB): 3.0
    Input Size: 800x1280
- Name: retinanet_scformer_ml_1x_coco
  In Collection: SCFormer
  Config: configs/retinanet_scformer_ml_1x_coco.py
  Metadata:
    Parameters: 32746043
    FLOPs: 221968763520
    Training Memory (GB): 4.6
    Input Size: 800x1280
- Name: scformer_l_300e_in1k
  In Collection: SCFormer
  Config: configs/scformer_l_300e_in1k.py
  Metadata:
    Parameters: 31389890
    FLOPs: 5162064192
    Training Memory (GB): 8.7
    Input Size: 224x224
- Name: scformer_l_300e_in1k_distill
  In Collection: SCFormer
  Config: configs/scformer_l_300e_in1k_distill.py
  Metadata:
    Parameters: 31389890
    FLOPs: 5162064192
    Training Memory (GB): 8.7
    Input Size: 224x224
- Name: scformer_m_300e_in1k
  In Collection: SCFormer
  Config: configs/scformer_m_300e_in1k.py
  Metadata:
    Parameters: 11816680
    FLOPs: 1481299328
    Training Memory (GB): 3.6
    Input Size: 224x224
- Name: scformer_m_300e_in1k_distill
  In Collection: SCFormer
  Config: configs/scformer_m_300e_in1k_distill.py
  Metadata:
    Parameters: 11816680
    FLOPs: 1481299328
    Training Memory (GB): 3.6
    Input Size: 224x224
- Name: scformer_ml_300e_in1k
  In Collection: SCFormer
  Config: configs/scformer_ml_300e_in1k.py
  Metadata:
    Parameters: 23013207
    FLOPs: 3445993168
    Training Memory (GB): 6.1
    Input Size: 224x224
- Name: scformer_ml_300e_in1k_distill
  In Collection: SCFormer
  Config: configs/scformer_ml_300e_in1k_distill.py
  Metadata:
    Parameters: 23013207
    FLOPs: 3445993168
    Training Memory (GB): 6.1
    Input Size: 224x224
- Name: scformer_s_300e_in1k
  In Collection: SCFormer
  Config: configs/scformer_s_300e_in1k.py
  Metadata:
    Parameters: 6709831
    FLOPs: 1016867680
    Training Memory (GB): 2.7
    Input Size: 224x224
- Name: scformer_s_300e_in1k_distill
  In Collection: SCFormer
  Config: configs/scformer_s_300e_in1k_distill.py
  Metadata:
    Parameters: 6709831
    FLOPs: 1016867680
    Training Memory (GB): 2.7
    Input Size: 224x224
- Name: scformer_xs_300e_in1k
  In Collection: SCFormer
  Config: configs/scformer_xs_300e_in1k.py
  Metadata:
    Parameters: 3863794
    FLOPs: 567644544
    Training Memory (GB): 1.5
    Input Size: 224x224
- Name: scformer_xs_300e_in1k_distill
  In Collection: SCFormer
  Config: configs/scformer_xs_300e_in1k_distill.py
  Metadata:
    Parameters: 3863794
    FLOPs: 567644544
    Training Memory (GB): 1.5
    Input Size: 224x224
- Name: scformer_xxs_300e_in1k
  In Collection: SCFormer
  Config: configs/scformer_xxs_300e_in1k.py
  Metadata:
    Parameters: 1939621
    FLOPs: 304198752
    Training Memory (GB): 1.0
    Input Size: 224x224
- Name: scformer_xxs_300e_in1k_distill
  In Collection: SCFormer
  Config: configs/scformer_xxs_300e_in1k_distill.py
  Metadata:
    Parameters: 1939621
    FLOPs: 304198752
    Training Memory (GB): 1.0
    Input Size: 224x224
- Name: upernet_iformer_s_160k_ade20k
  In Collection: IFormer
  Config: configs/upernet_iformer_s_160k_ade20k.py
  Metadata:
    Parameters: 49167596
    FLOPs: 1079291609088
    Training Memory (GB): 3.8
    Input Size: 512x2048
- Name: upernet_scformer_l_160k_ade20k
  In Collection: SCFormer
  Config: configs/upernet_scformer_l_160k_ade20k.py
  Metadata:
    Parameters: 61378102
    FLOPs: 950896887040
    Training Memory (GB): 3.7
    Input Size: 512x2048
