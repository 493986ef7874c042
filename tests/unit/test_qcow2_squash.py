import json
import subprocess

import pytest

from hostagent.disks.qcow2 import Qcow2Disks, _chain

# The size of each layer, and what is done to it. The disk grows on the way, as an image's does.
STORY = [
    (4, "write -P 1 0 3M"),
    (4, "write -P 2 1M 100k"),
    (4, "write -z 2M 256k"),
    (8, "write -P 3 5M 1M"),
    (8, "write -P 0 0 64k"),
    *((8, f"write -P {number} {number * 70}k 512") for number in range(4, 16)),
]


def named(layers):
    return f"json:{json.dumps(_chain(layers))}"


@pytest.mark.parametrize("keep", [0, 1, 2, 4, 15])
async def test_a_merged_layer_stands_in_for_those_above_the_kept_ones_and_copies_none_of_these(tmp_path, keep):
    disks, layers, merged = Qcow2Disks(), [], tmp_path / "merged"
    for number, (size_mb, command) in enumerate(STORY):
        layers.append(tmp_path / str(number))
        await disks.create_empty(layers[-1], size_mb)
        subprocess.run(["qemu-io", "-c", command, named(layers)], check=True, capture_output=True)
    before = [layer.read_bytes() for layer in layers]

    await disks.squash([tmp_path / "absent"] * keep + layers[keep:], keep, merged, 8)

    subprocess.run(["qemu-img", "compare", named(layers), named([*layers[:keep], merged])], check=True)
    assert [layer.read_bytes() for layer in layers] == before
    assert set(tmp_path.iterdir()) == {*layers, merged}
    assert (merged.stat().st_size < 3 << 20) == (keep > 0)
