"""The standard datasets for images, audio and text."""

from benchsuite.zoo.assets import Asset, File

# Jeremy Howard's subset of ImageNet (Deng et al., 2009).
IMAGENETTE = Asset(
    name="imagenette2-320",
    medium="images",
    member="imagenette2-320/val",
    files=(
        File(
            "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",
            "md5:3df6f0d01a2c9592104656642f5e78a3",
            341_663_724,
        ),
    ),
)

# Panayotov, Chen, Povey and Khudanpur (2015), CC BY 4.0.
LIBRISPEECH = Asset(
    name="librispeech-dev-clean",
    medium="audio",
    member="LibriSpeech/dev-clean",
    files=(
        File(
            "https://www.openslr.org/resources/12/dev-clean.tar.gz",
            "sha256:76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
            337_926_286,
        ),
    ),
)

# Merity, Xiong, Bradbury and Socher (2016), from Wikipedia under CC BY-SA.
WIKITEXT_2 = Asset(
    name="wikitext-2",
    medium="text",
    files=(
        File(
            "https://raw.githubusercontent.com/pytorch/examples/77f55b912142e11fcfdf5b530231fb9c52f181e8"
            "/word_language_model/data/wikitext-2/valid.txt",
            "sha256:f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
            1_121_681,
        ),
    ),
)
