"""Folders and tables that must be packed rightly, or be refused with the argument that says what is meant."""

import json
import warnings

import pytest
from torchvision.datasets import ImageFolder

from streamdata import DataError, open_dataset, write_ffcv_dataset
from tests.support.shards import jpeg, write, write_shards


@pytest.fixture
def make(tmp_path):
    def make(*images, **files):
        """Writes `jpeg(n)` under the n-th name. In the names of other files, `__` is a slash and `_` a dot."""
        for number, name in enumerate(images):
            write(tmp_path / "in" / name, jpeg(number))
        for name, text in files.items():
            write(tmp_path / "in" / name.replace("__", "/").replace("_", "."), text)
        return tmp_path / "in"

    return make


@pytest.fixture
def pack(run, tmp_path):
    def pack(source, *flags):
        output = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        result = run("pack", source, output, *flags)
        assert (result.code, result.err) == (0, "")
        return open_dataset(output)

    return pack


@pytest.fixture
def refusal(run, tmp_path):
    def refusal(source, *flags, command="pack"):
        result = run(command, source, tmp_path / "refused", *flags)
        assert result.code == 1 and not (tmp_path / "refused").exists()
        return result.err

    return refusal


def values(data, field):
    return [sample[field] for sample in data]


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "data/{split}2017/{kind}"])
def test_a_split_is_chosen_and_keeps_the_training_labels(make, pack, refusal, run, tmp_path, layout):
    folders = [("train", "cat"), ("train", "dog"), ("val", "dog")]
    source = make(*(layout.format(split=split, kind=kind) + "/1.jpg" for split, kind in folders))
    assert "--split all" in refusal(source)
    assert "--split all" in refusal(source, command="export-ffcv")
    assert "no split 'test'" in refusal(source, "--split", "test")
    for split, labels in [("train", [0, 1]), ("val", [1]), ("all", [0, 1, 1])]:
        data = pack(source, "--split", split)
        assert (data.classes, values(data, "label")) == (["cat", "dog"], labels)
        facts = run("export-ffcv", source, tmp_path / "a.ffcv", "--split", split, "--json").facts
        assert values(open_dataset(tmp_path / "a.ffcv"), "label") == labels
        assert facts["account"]["used"] == {"samples": len(labels)}
        assert sum(left["count"] for left in facts["account"]["left"]) == 3 - len(labels)


@pytest.mark.parametrize(
    ("images", "tables"),
    [
        (
            ["train/a.jpg", "val/a.jpg"],
            {
                "train__metadata_jsonl": '{"file_name": "a.jpg", "text": "seen"}',
                "val__metadata_jsonl": '{"file_name": "a.jpg", "text": "held"}',
            },
        ),
        (["img/a.jpg", "img/b.jpg"], {"train_csv": "path,text\na.jpg,seen", "val_csv": "path,text\nb.jpg,held"}),
        (["a.jpg", "b.jpg"], {"t_csv": "path,text,split\na.jpg,seen,train\nb.jpg,held,val"}),
        (["train/a.jpg", "val/a.jpg"], {"t_csv": "path,text\ntrain/a.jpg,seen\nval/a.jpg,held"}),
        (["train-1.jpg", "val-1.jpg"], {"train-1_txt": "seen", "val-1_txt": "held"}),
    ],
)
def test_splits_with_captions_are_not_merged(make, pack, refusal, images, tables):
    source = make(*images, **tables)
    assert "--split" in refusal(source)
    data = pack(source, "--split", "val")
    assert (values(data, ".jpg"), values(data, "text")) == ([jpeg(1)], ["held"])
    if "t_csv" in tables:
        assert "--split" in refusal(source / "t.csv")


def test_classes_that_are_named_like_splits_are_classes(make, pack):
    classes = ["bullet train", "bus", "car", "cup", "test tube"]
    assert pack(make(*(f"{name}/1.jpg" for name in classes))).classes == classes


def test_two_levels_that_could_each_be_the_classes_need_a_choice(make, pack, refusal):
    source = make("2019/cat/1.jpg", "2019/dog/1.jpg", "2020/cat/1.jpg", "2020/dog/1.jpg")
    assert "--class-level 2" in refusal(source)
    assert values(pack(source, "--class-level", 2), "label") == [0, 1, 0, 1]
    assert values(pack(source, "--class-level", 1), "label") == [0, 0, 1, 1]


def test_masks_do_not_become_a_class(make, refusal):
    assert "images would become a class" in refusal(make("images/1.jpg", "masks/1.png"))


@pytest.mark.parametrize("table", ["path,caption\nx/a.jpg,one\ny/b.jpg,two", "image,caption\na.jpg,one\nb.jpg,two"])
@pytest.mark.parametrize("name", ["captions_csv", "captions_txt", "notes__list_csv"])
def test_subfolders_beside_a_table_get_its_captions(make, pack, name, table):
    data = pack(make("x/a.jpg", "y/b.jpg", **{name: table}))
    assert (data.classes, values(data, "text")) == (None, ["one", "two"])


@pytest.mark.parametrize("folder", ["cat/@eaDir/a.jpg", "@eaDir/cat", "#recycle", "cat/thumbs", "cat/@nas/a.jpg"])
def test_thumbnails_are_left_out_and_counted(make, pack, run, tmp_path, folder):
    source = make("cat/a.jpg", "dog/a.jpg", f"{folder}/THUMB.jpg")
    assert values(pack(source), "label") == [0, 1]
    assert "left: 1 thumbnails" in run("export-ffcv", source, tmp_path / "a.ffcv").out
    assert len(open_dataset(tmp_path / "a.ffcv")) == 2


@pytest.mark.parametrize("within", ["", "metadata.csv"])
def test_a_second_image_in_each_row_is_packed_and_other_columns_are_counted(make, pack, run, tmp_path, within):
    source = make("a.jpg", "edges/a.jpg", metadata_csv="image,guide,text,old\na.jpg,edges/a.jpg,one,DSC1.jpg")
    [sample] = pack(source / within)
    assert (sample[".jpg"], sample[".guide.jpg"], sample["text"]) == (jpeg(0), jpeg(1), "one")
    assert "left: 1 cells of the column 'old'" in run("pack", source / within, tmp_path / "again").out


def test_a_flat_folder_gives_images_alone_with_their_masks(make, pack):
    data = pack(make("a.jpg", "b.jpg", "a.mask.jpg", README_md="Photos"))
    assert (data.classes, values(data, ".jpg"), data[0][".mask.jpg"]) == (None, [jpeg(0), jpeg(1)], jpeg(2))


@pytest.mark.filterwarnings("always::streamdata.errors.DataWarning")
@pytest.mark.parametrize("files", [{"t_csv": "id,alt\n1,x"}, {"texts__a_txt": "x"}, {"t_csv": "a.jpg,3"}])
def test_images_are_not_packed_alone_beside_what_may_describe_them(make, refusal, run, tmp_path, files):
    source = make("a.jpg", **files)
    assert "--class-level 0" in refusal(source)
    assert "Packed 1 samples" in run("pack", source, tmp_path / "out", "--class-level", 0).out


def test_many_unread_images_are_refused(make, pack, refusal):
    source = make("a.jpg", *(f"{number}.heic" for number in range(20)))
    assert "20 images in a format that is not read" in refusal(source)
    assert len(pack(source, "--skip-missing")) == 1


def test_coco_names_may_have_backslashes(make, pack):
    coco = {"images": [{"id": 1, "file_name": ".\\x\\a.jpg"}], "annotations": [{"image_id": 1, "caption": "one"}]}
    source = make("x/a.jpg", coco_json=json.dumps(coco))
    assert values(pack(source / "coco.json"), "text") == values(pack(source), "text") == ["one"]


def test_a_caption_file_with_the_images_whole_name_is_its_own(make, pack):
    assert values(pack(make("a.jpg", "a.png", a_txt="jpg", a_png_txt="png")), "text") == ["jpg", "png"]


def test_a_dead_link_to_a_class_folder_keeps_its_label(make, tmp_path, run):
    source = make("ant/1.jpg", "cat/1.jpg")
    (source / "bison").symlink_to(tmp_path / "gone")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        assert "in/bison" in run("pack", source, tmp_path / "out").err
    assert values(open_dataset(tmp_path / "out"), "label") == [0, 2]


def test_an_export_of_shards_takes_a_split_and_shows_its_account(run, refusal, tmp_path):
    write_shards(tmp_path / "in/train", [3, 2])
    write_shards(tmp_path / "in/val", [4])
    assert "--split" in refusal(tmp_path / "in", command="export-ffcv")
    account = run("export-ffcv", tmp_path / "in", tmp_path / "a.ffcv", "--split", "train", "--json").facts["account"]
    assert account["used"] == {"shards": 2, "samples": 5}
    assert [left["example"] for left in account["left"]] == ["val/00000.tar"]


def test_a_split_beside_a_folder_of_another_name_is_no_class(make, pack, refusal):
    source = make("train/cat/1.jpg", "train/dog/1.jpg", "unlabeled/1.jpg")
    assert "several splits: train, unlabeled" in refusal(source)
    assert pack(source, "--split", "train").classes == ["cat", "dog"]
    assert pack(source, "--split", "unlabeled").classes is None


def test_an_image_folder_whose_classes_are_splits_is_not_exported(make, tmp_path):
    source = make("train/cat/1.jpg", "val/cat/1.jpg")
    with pytest.raises(DataError, match="train, val, which are splits"):
        write_ffcv_dataset(ImageFolder(source), write_path=tmp_path / "a.ffcv")
