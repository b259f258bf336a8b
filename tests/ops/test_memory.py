"""Large tensors that leave their pages to the next."""

import mmap

import pytest
import torch

from monai_ext.ops import memory

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux maps them directly")


def filled(megabytes, value):
    return memory.empty([megabytes << 18], torch.float32, torch.device("cpu")).fill_(value)


def test_pages_are_reused_only_once_no_view_of_them_lives(monkeypatch, request):
    monkeypatch.setattr(memory, "_spare", [])
    monkeypatch.setattr(memory, "_SPARE_BYTES", 20 << 20)
    token = memory.reuses_pages.set(True)
    request.addfinalizer(lambda: memory.reuses_pages.reset(token))
    view = filled(4, 1)[5:]
    start = view.untyped_storage().data_ptr()
    other = filled(4, 2)
    assert (view == 1).all()
    del view
    assert filled(3, 3).data_ptr() == start
    assert filled(16, 4).sum() == 16 << 20 and (other == 2).all()
    del other
    filled(32, 5)
    assert sum(map(len, memory._spare)) == 4 << 20
    memory.reuses_pages.set(False)
    filled(2, 6)
    assert not memory._spare
