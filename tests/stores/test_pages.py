import mmap

import numpy as np
import pytest

from rankplane.storage.pages import PageWriter, prefault


@pytest.mark.parametrize("size", [1, 2 << 20, (5 << 20) + 3])
def test_a_mapping_keeps_its_content_and_its_file_is_untouched(tmp_path, size):
    path, content = tmp_path / "values", np.random.default_rng(0).bytes(size)
    path.write_bytes(content)
    changed = path.stat().st_ctime_ns
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        prefault(mapped)
        assert mapped[:] == content
    assert path.stat().st_ctime_ns == changed


@pytest.mark.parametrize("seed", range(8))
def test_a_file_holds_what_was_appended_wherever_its_pieces_end(tmp_path, seed):
    random, page = np.random.default_rng(seed), 2 << 20
    sizes = random.choice([0, 1, 4096, page - 1, page, page + 1, 2 * page + 7], 6)
    pieces = [random.integers(1, 256, size, np.uint8) for size in sizes]
    writer = PageWriter(tmp_path / "values")
    for piece in pieces:
        writer.append(piece)
    writer.close()
    assert (tmp_path / "values").read_bytes() == b"".join(pieces)


def test_a_small_file_never_takes_a_huge_page_of_the_disk(tmp_path):
    writer = PageWriter(tmp_path / "values")
    writer.append(np.arange(12).reshape(3, 4)[:, ::2])
    assert np.fromfile(tmp_path / "values", np.int64).tolist() == [0, 2, 4, 6, 8, 10]
