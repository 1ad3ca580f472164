_base_ = ["scformer_l_300e_in1k.py"]

model = dict(type="HardDistilledClassifier", teacher="regnety_160.deit_in1k")
randomness = dict(seed=0)
