"""Each makes one input and gives it to the product. None imports torch, which the cap excludes."""

import gzip
import io
import json
import shutil
import tarfile
import zipfile
from datetime import UTC, datetime

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError

from tests.fuzz import mutations
from triton_lora.api.addresses import parse_address, parse_prefix
from triton_lora.api.memory import Size, parse_size
from triton_lora.api.model import Duration, parse_duration
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.merge import prepare_merge
from triton_lora.sources import local_copy

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_ADDRESSES = (
    "hf://org/repo@refs/pr/1/sub/folder",
    "s3://bucket/a/b.tar.gz",
    "https://[::1]:8443/a/b.zip?signature=1#top",
    "pvc://claim/a/b",
    f"oci://registry.example:5000/a/b:v1@sha256:{'0' * 64}",
)
_ROLES = ("lora_A", "lora_B", "lora_up", "lora_down", "alpha", "dora_scale", "hada_w1_a", "lokr_w1")
_OTHER_KEYS = (
    lambda path, side: f"{path}.lora_{'AB'[side]}",
    lambda path, side: f"{path}.lora_{'ab'[side]}",
    lambda path, side: f"{path[6:].replace('self_', '')}.lora_{'ab'[side]}.weight",
    lambda path, side: f"{path}.lora_{'AB'[side]}.weight",
    lambda path, side: f"{sum(map(ord, path)) % 4}:{('down', 'up')[side]}",
    lambda path, side: (
        f"{path[:24]}.adapter_layer.lora_kqv_adapter.linear_{('in', 'out')[side]}.weight"
    ),
    lambda path, side: f"{path}.lora_A.weight" if side else f"bundle_emb.{path}.clip_l",
)
_OTHER_CONFIGS = (
    {},
    {"enable_lora": [True, False, True]},
    {"target_parameters": ["q_proj.weight", "v_proj.bias"]},
    {"lora_parameters": {"rank": 3, "scale": 2.0, "alpha": 1}, "lora_layers": 2},
)
_SIDE_FILES = ("a.pt", "pytorch_model.bin", "a_emb.safetensors", "learned_embeds.bin")
_SIDE_KEYS = (
    *("model.norm.weight", "lm_head.weight", "score.weight", "v_head.weight", "unet.conv_in.bias"),
    *("clip_l", "clip_g", "t5", "<s0>", "model.layers.0.mlp.up_proj.lora_A.weight"),
)
_ROPES = (
    {"rope_parameters": {"full_attention": {"rope_type": "yarn", "factor": 2}}},
    {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 5},
    {"text_config": {"rope_theta": 5}},
)
_DURATION, _SIZE = TypeAdapter(Duration), TypeAdapter(Size)


def _merge(sound, case):
    prepare_merge(sound / "base", case / "adapter", MergeOptions()).write(case / "out")


def _adapter(chance, sound, case):
    return shutil.copytree(chance.choice(sorted(sound.glob("adapter-*"))), case / "adapter")


def adapter_config(chance, sound, case):
    path = _adapter(chance, sound, case) / CONFIG
    if chance.random() < 0.1:
        path.write_bytes(mutations.of_bytes(chance, path.read_bytes()))
    else:
        path.write_text(json.dumps(mutations.of_json(chance, json.loads(path.read_text()))))
    _merge(sound, case)


def safetensors_header(chance, sound, case):
    path = _adapter(chance, sound, case) / WEIGHTS
    data = path.read_bytes()
    if chance.random() < 0.4:
        path.write_bytes(mutations.of_bytes(chance, data))
    else:
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(mutations.of_json(chance, json.loads(data[8:end]))).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    _merge(sound, case)


def adapter_tensors(chance, sound, case):
    """A sound file whose tensors make no sense."""
    path = _adapter(chance, sound, case) / WEIGHTS
    tensors = safetensors.numpy.load_file(path)
    if chance.random() < 0.5:
        (path.parent / CONFIG).unlink()
        tensors = {_as_kohya(name): each for name, each in tensors.items()}
    for name in chance.sample(sorted(tensors), chance.choice((1, 1, 2))):
        tensor, start = tensors.pop(name), name.partition(".lora_")[0]
        shape = [chance.choice((0, 1, 3, 16, *tensor.shape)) for _ in range(chance.randint(0, 5))]
        other = chance.choice(
            (tensor.T.copy(), tensor[..., None, None], tensor * 1e30, np.ones(shape, np.float16))
        )
        role = f"{start}.{chance.choice(_ROLES)}{chance.choice(('', '.weight', '.bias'))}"
        tensors |= chance.choice(({}, {name: other}, {role: tensor}, {name: tensor, role: other}))
    safetensors.numpy.save_file(tensors, path)
    _merge(sound, case)


def _as_kohya(name):
    path, dot, role = name.removeprefix("base_model.model.").partition(".lora_")
    role = role.replace("A.", "down.").replace("B.", "up.")
    return f"lora_te_{path.replace('.', '_')}{dot}{role}"


def torch_pickle(chance, sound, case):
    folder = shutil.copytree(sound / "adapter-plain", case / "adapter")
    (folder / WEIGHTS).unlink()
    data = (sound / chance.choice(("zipped.bin", "legacy.bin"))).read_bytes()
    if data.startswith(b"PK") and chance.random() < 0.6:
        # With right checksums, or the unpickler would never see the change.
        with zipfile.ZipFile(io.BytesIO(data)) as source:
            records = {name: source.read(name) for name in source.namelist()}
        (index,) = (name for name in records if name.endswith("data.pkl"))
        data = _zipped(records | {index: mutations.of_bytes(chance, records[index])}, 0)
    else:
        data = mutations.of_bytes(chance, data)
    (folder / "adapter_model.bin").write_bytes(data)
    _merge(sound, case)


def other_trainers(chance, sound, case):
    """Sound tensors under the names, and beside the configs, of trainers that did not make them."""
    folder = shutil.copytree(sound / "adapter-plain", case / "adapter")
    key, tensors = chance.choice(_OTHER_KEYS), {}
    for name, tensor in safetensors.numpy.load_file(folder / WEIGHTS).items():
        path, side = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        tensor = chance.choice([tensor] * 12 + [tensor.T, tensor[..., None], tensor[:1], tensor[0]])
        tensors[key(path, "AB".index(side))] = tensor.copy()
    safetensors.numpy.save_file(tensors, folder / WEIGHTS)
    config = json.loads((folder / CONFIG).read_text()) | chance.choice(_OTHER_CONFIGS)
    if chance.random() < 0.5:
        config = mutations.of_json(chance, config)
    (folder / CONFIG).write_text(json.dumps(config))
    _merge(sound, case)


def files_beside(chance, sound, case):
    """A sound adapter, with settings, modules or weights beside it that are not."""
    folder = shutil.copytree(sound / "adapter-plain", case / "adapter")
    kind, side = chance.random(), folder / chance.choice(_SIDE_FILES)
    if kind < 0.35:
        config = json.loads((sound / "base/config.json").read_text()) | chance.choice(_ROPES)
        (folder / "config.json").write_text(json.dumps(mutations.of_json(chance, config)))
    elif kind < 0.45:
        modules = mutations.of_json(chance, [{"path": ""}, {"path": "1_Normalize"}])
        (folder / "modules.json").write_text(json.dumps(modules))
    elif kind < 0.6:
        side.write_bytes(mutations.of_bytes(chance, (sound / "zipped.bin").read_bytes()))
    else:
        shape = [chance.choice((0, 1, 16, 50)) for _ in range(chance.randint(0, 3))]
        tensor = np.ones(shape, chance.choice((np.float32, np.float16, np.int64)))
        safetensors.numpy.save_file(dict.fromkeys(chance.sample(_SIDE_KEYS, 2), tensor), side)
    _merge(sound, case)


def nemo_archive(chance, sound, case):
    files = {
        "./model_config.yaml": b"peft:\n  lora_tuning: {adapter_dim: 3, alpha: 7}\n",
        "./model_weights.ckpt": (sound / chance.choice(("zipped.bin", "legacy.bin"))).read_bytes(),
    }
    if name := chance.choice([*files, None]):
        data = _tarred(files | {name: mutations.of_bytes(chance, files[name])})
    else:
        data = mutations.of_bytes(chance, _tarred(files))
    (case / "adapter").write_bytes(data)
    _merge(sound, case)


def archive(chance, sound, case):
    files = {f"v1/{e.name}": e.read_bytes() for e in sorted((sound / "adapter-plain").iterdir())}
    if chance.random() < 0.3:
        name = mutations.of_text(chance, chance.choice(sorted(files)))
        files[name.replace("\ud800", "")] = chance.choice([b"", *files.values()])
    data = chance.choice((_zipped, _tarred))(files)
    if chance.random() < 0.8:
        data = mutations.of_bytes(chance, data)
    if not data.startswith(b"PK") and chance.random() < 0.6:
        data = gzip.compress(data, 1, mtime=0)
        data = mutations.of_bytes(chance, data) if chance.random() < 0.3 else data
    (case / "download").write_bytes(data)
    with local_copy(str(case / "download"), kind="adapter") as fetched:
        assert all(each.is_dir() or each.is_file() for each in fetched.path.rglob("*"))
    assert [each.name for each in case.iterdir()] == ["download"]


def _zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as packed:
        for name, data in files.items():
            packed.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def _tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as packed:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            # An extended header has no checksum, so changes to it are read.
            member.size, member.pax_headers = len(data), {"size": str(len(data)), "path": name}
            packed.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def address(chance, sound, case):
    parse = chance.choice((parse_address, parse_prefix))
    parsed = parse(mutations.of_text(chance, chance.choice(_ADDRESSES)))
    again = parse(str(parsed))
    assert (again.segments, again.revision) == (parsed.segments, parsed.revision), parsed
    assert ".." not in parsed.segments


def duration_or_size(chance, sound, case):
    """What the schema admits can be worked with."""
    try:
        if chance.random() < 0.5:
            text = _DURATION.validate_python(mutations.of_text(chance, "9999h30m5s"))
            assert datetime.now(UTC) + parse_duration(text) > datetime.now(UTC), text
        else:
            assert (
                0 <= parse_size(_SIZE.validate_python(mutations.of_text(chance, "1.5Ti"))) < 2**63
            )
    except ValidationError as error:
        raise Refusal("Invalid", str(error)) from error


def planted_crash(chance, sound, case):
    raise KeyError


def planted_hang(chance, sound, case):
    sum(range(10**12))


def planted_bomb(chance, sound, case):
    try:
        bytearray(2**31)
    except MemoryError as error:
        raise Refusal("Corrupt", "This file is said to be corrupt.") from error
