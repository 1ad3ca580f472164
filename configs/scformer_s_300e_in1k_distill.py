_base_ = ["scformer_s_300e_in1k.py"]

model = dict(type="HardDistilledClassifier", teacher="regnety_160.deit_in1k")
randomness = dict(seed=0)
