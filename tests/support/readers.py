"""The two ways to read shards, behind one face, so that a test covers both."""

from functools import partial

from streamdata import Loader, apply_transform, open_dataset
from streamdata.pipes import FileLister, FileOpener


def chain(roots, masks="*.tar", **options):
    return FileOpener(FileLister(roots, masks, recursive=True, **options), mode="b").load_from_tar().webdataset()


def through_loader(source, exif_orientation=False, **options):
    data = open_dataset(source, **options)
    loader = Loader(data, 16, shuffle=False, num_workers=0, exif_orientation=exif_orientation)
    return [row for batch in loader for row in zip(*batch)]


def through_pipes(source, exif_orientation=False, **options):
    samples = chain(source, ["*.tar", "*.tar.*", "*.tgz"], **options)
    return list(samples.map(partial(apply_transform, exif_orientation=exif_orientation)))
