"""The baseline of `time_to_accuracy`: fastai, as in its vision tutorial. The last output line is top-1 accuracy."""

import sys

from fastai.vision.all import ImageDataLoaders, Resize, accuracy, aug_transforms, set_seed, vision_learner

if __name__ == "__main__":
    data_root, backbone = sys.argv[1:]
    set_seed(0)
    loaders = ImageDataLoaders.from_folder(
        data_root, train="train", valid="val", item_tfms=Resize(224), batch_tfms=aug_transforms(), bs=32
    )
    learner = vision_learner(loaders, backbone, metrics=accuracy)
    with learner.no_bar():
        learner.fine_tune(5)
    print(learner.recorder.values[-1][-1])
