"""Files in the format that torch wrote before 1.6, and no longer opens safely itself."""

import os
from functools import partial

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from milbench.errors import SlideError
from milbench.features import old_torch_files, ready_made
from milbench.features.encoder import TimmEncoder

save_old = partial(torch.save, _use_new_zipfile_serialization=False)


@given(
    dtype=st.sampled_from(list(old_torch_files.KINDS.values())),
    rows=st.integers(0, 9),
    start=st.integers(0, 3),
    protocol=st.sampled_from([2, 4]),
)
def test_tensors_and_their_views_arrive_whole(tmp_path_factory, dtype, rows, start, protocol):
    path = tmp_path_factory.mktemp("old") / "a.pt"
    whole = (torch.rand(rows, 6) * 100).to(dtype)
    saved = {"whole": whole, "view": whole[start:, ::2].T, "n": [3, torch.ones(2)]}
    save_old(saved, path, pickle_protocol=protocol)
    assert old_torch_files.is_old(path)
    torch.testing.assert_close(old_torch_files.load(path, {}), saved, rtol=0, atol=0)


def test_a_file_that_is_cut_short_or_holds_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_old({"features": torch.ones(50, 8), "more": Payload()}, tmp_path / "code.pt")
    save_old(torch.nn.Parameter(torch.ones(50, 8)), short := tmp_path / "short.pt")
    assert ready_made.inspect(short).tiles == 50
    os.truncate(short, short.stat().st_size - 1)
    for name in ("code.pt", "short.pt"):
        with pytest.raises(SlideError, match="damaged, or could run code"):
            ready_made.inspect(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_an_old_checkpoint_of_an_encoder_loads(tmp_path):
    network = timm.create_model("test_resnet", num_classes=0).eval()
    save_old({"state_dict": network.state_dict(), "epoch": 3}, tmp_path / "old.pth")
    encoder = TimmEncoder(architecture="test_resnet", args={}, mean=[0] * 3, std=[1] * 3).eval()
    encoder.load_weights(tmp_path / "old.pth")
    torch.testing.assert_close(encoder(tiles := torch.rand(2, 3, 32, 32)), network(tiles))
