"""Past a stated limit, a reader refuses before it allocates."""

import json
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
from keras import layers

import keras_fusednorm as kf
from keras_fusednorm.weights import limits
from keras_fusednorm.weights.readers import state_dict
from tests.helpers import stack
from tests.loading import refused, write_tf1


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return stack((3,), layers.Dense(2))


def with_config(model, path, change, version="2.4.0"):
    model.save(path)
    if path.endswith(".h5"):
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = change(file.attrs["model_config"])
            file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = version
        return path
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(f"changed_{path}", "w") as new:
        for name in old.namelist():
            new.writestr(
                name, change(old.read(name).decode()) if name == "config.json" else old.read(name)
            )
    return f"changed_{path}"


def test_nesting(model):
    deep = "a/" * (limits.NESTING + 1)
    with h5py.File("m.h5", "w") as file:
        file[f"{deep}vars/0"] = np.ones(3)
    loop = {}
    loop["again"] = loop
    config = with_config(model, "m.keras", lambda _: "[" * 10**5 + "]" * 10**5)
    for source in ("m.h5", {deep.replace("/", "."): np.ones(3)}, loop, config):
        refused(model, source, "nests more than 200")
    refused(model, write_tf1("tf1", {f"{deep}kernel": [1]}), "nests more than 200")


def test_the_count_of_layers(model):
    config = json.dumps({"config": {"layers": [0] * (limits.LAYERS + 1)}})
    refused(model, with_config(model, "m.keras", lambda _: config), "too many layers")


def test_a_declared_array(model):
    vast = np.broadcast_to(np.float32(0), (2**18, 2**18))
    refused(model, {"fc.weight": vast}, "too many values")


@pytest.mark.parametrize(
    ("path", "version"), [("m.keras", "3"), ("m.h5", "2.4.0"), ("m.h5", "3.9")]
)
def test_a_config_that_declares_more_than_its_file_holds(model, path, version):
    def widen(text):
        text = text.replace('"units": 2', f'"units": {10**11}')
        return text.replace("batch_shape", "batch_input_shape") if version < "3" else text

    with pytest.raises(kf.CheckpointError, match="declares weights of"):
        kf.load_model(with_config(model, path, widen, version))


def test_a_member_that_claims_to_unpack_beyond_reason(model):
    model.save("m.keras")
    with zipfile.ZipFile("m.keras") as old, zipfile.ZipFile("bomb.keras", "w") as new:
        new.writestr("model.weights.h5", bytes(2**22), zipfile.ZIP_BZIP2)
        new.writestr("config.json", old.read("config.json"))
    refused(model, "bomb.keras", "too many bytes")


def test_a_config_of_too_many_values_is_not_parsed(model):
    path = with_config(model, "m.keras", lambda _: "no JSON" + "," * (limits.CONFIG_VALUES + 1))
    refused(model, path, "too many values in its config")


def test_safetensors_with_too_many_layers_is_refused_by_its_keys(model, monkeypatch):
    monkeypatch.setattr(limits, "LAYERS", 3)
    monkeypatch.setattr(state_dict, "read", None)
    safetensors.numpy.save_file({f"{i}.weight": np.ones(1) for i in range(4)}, "m.safetensors")
    refused(model, "m.safetensors", "too many layers")
