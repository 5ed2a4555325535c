"""The paper's five datasets (§5.2): where they are published, and what their archives contain."""

from typing import NamedTuple


class Archive(NamedTuple):
    url: str
    annotation_files: tuple[str, ...] = ()  # the file names that the readers use
    image_splits: tuple[str, ...] = ()  # the splits whose images it holds
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class Dataset(NamedTuple):
    home_page: str
    terms: str
    archives: tuple[Archive, ...]


GQA_URL = "https://downloads.cs.stanford.edu/nlp/data/gqa"
VIZWIZ_URL = "https://vizwiz.cs.colorado.edu/VizWiz_final"
AQUA_URL = "https://raw.githubusercontent.com/noagarcia/ArtVQA/e0f070970f35e6e1546b180083d6c09eeeceefb8/AQUA"
VQAAB_URL = "https://s3.amazonaws.com/cvmlp/vqa/abstract_v002"

CLEVR_ARCHIVES = (
    Archive(
        "https://dl.fbaipublicfiles.com/clevr/CLEVR_v1.0.zip",
        annotation_files=("CLEVR_train_questions.json", "CLEVR_val_questions.json"),
        image_splits=("train", "test"),
        sha256="5cd61cf1096ed20944df93c9adb31e74d189b8459a94f54ba00090e5c59936d1",
    ),
)
GQA_ARCHIVES = (
    Archive(
        f"{GQA_URL}/questions1.2.zip",
        annotation_files=("train_balanced_questions.json", "testdev_balanced_questions.json"),
        sha256="cffe92775624693799d70c15db631d4373e4d09b44153e1757ccf1d5fb3fc623",
    ),
    Archive(
        f"{GQA_URL}/images.zip",
        image_splits=("train", "test"),
        sha256="02ce5c49c793accd5305356de9c39a50f80a7aaac193b0203de30dbbc65bde62",
    ),
)
VIZWIZ_ARCHIVES = (
    Archive(
        f"{VIZWIZ_URL}/vqa_data/Annotations.zip",
        annotation_files=("train.json", "val.json"),
        sha256="dbc32fc1e3f1b1039aea906030d569d6c238b4ddb2eea5e3453a6a565c829ec9",
    ),
    Archive(
        f"{VIZWIZ_URL}/images/train.zip",
        image_splits=("train",),
        sha256="f31d712fe0bd6b136b100b7d5677b0006dcda64704f0b5f7af2f5f1373215d74",
    ),
    Archive(
        f"{VIZWIZ_URL}/images/val.zip",
        image_splits=("test",),
        sha256="7cc829c1fbcbc9ffd0a895f9df33d4b365557289c037a578ea9f812e41422469",
    ),
)
AQUA_ARCHIVES = (
    Archive(f"{AQUA_URL}/train.json", annotation_files=("train.json",)),
    Archive(
        f"{AQUA_URL}/test.json",
        annotation_files=("test.json",),
        sha256="559730e64cffec1dfb9c8d45c876ffcbaa1b38e109cdb316651dae0f5e12b017",
    ),
    Archive("https://researchdata.aston.ac.uk/380/1/SemArt.zip", image_splits=("train", "test")),
)
VQAAB_ARCHIVES = (
    Archive(f"{VQAAB_URL}/vqa/Annotations_Train_abstract_v002.zip", ("abstract_v002_train2015_annotations.json",)),
    Archive(f"{VQAAB_URL}/vqa/Annotations_Val_abstract_v002.zip", ("abstract_v002_val2015_annotations.json",)),
    Archive(
        f"{VQAAB_URL}/vqa/Questions_Train_abstract_v002.zip", ("OpenEnded_abstract_v002_train2015_questions.json",)
    ),
    Archive(f"{VQAAB_URL}/vqa/Questions_Val_abstract_v002.zip", ("OpenEnded_abstract_v002_val2015_questions.json",)),
    Archive(f"{VQAAB_URL}/scene_img/scene_img_abstract_v002_train2015.zip", image_splits=("train",)),
    Archive(f"{VQAAB_URL}/scene_img/scene_img_abstract_v002_val2015.zip", image_splits=("test",)),
)

DATASETS = {
    "clevr": Dataset("https://cs.stanford.edu/people/jcjohns/clevr/", "CC BY 4.0", CLEVR_ARCHIVES),
    "gqa": Dataset("https://cs.stanford.edu/people/dorarad/gqa/", "see the home page", GQA_ARCHIVES),
    "vizwiz": Dataset("https://vizwiz.org/tasks-and-datasets/vqa/", "CC BY 4.0", VIZWIZ_ARCHIVES),
    "aqua": Dataset(
        "https://github.com/noagarcia/ArtVQA",
        "MIT for the questions; for the images see https://researchdata.aston.ac.uk/380/",
        AQUA_ARCHIVES,
    ),
    "vqaab": Dataset("https://visualqa.org/download.html", "see the home page", VQAAB_ARCHIVES),
}
