"""PyTorch flattens an image with its channels first. `torch.nn` is the oracle, both ways."""

import keras
import pytest
from keras import layers

import keras_fusednorm as kf
from tests.helpers import array, assert_close, scramble, stack
from tests.loading import refused
from tests.weights.test_pytorch_weights import BATCH, NORM, random_values, tensors

torch = pytest.importorskip("torch")
nn = torch.nn
X = array((2, 4, 4, 2))

# What follows a convolution whose result is 3 x 3 x 3, on each side.
CASES = {
    "flatten": lambda: ([nn.Flatten(), nn.Linear(27, 5)], [layers.Flatten(), layers.Dense(5)]),
    "reshape": lambda: (
        [nn.Flatten(), nn.ReLU(), nn.Linear(27, 5)],
        [layers.Reshape((-1,)), layers.ReLU(), layers.Dropout(0.1), layers.Dense(5)],
    ),
    "norms between": lambda: (
        [nn.Flatten(), nn.BatchNorm1d(27), nn.LayerNorm(27), nn.Linear(27, 5)],
        [
            layers.Flatten(),
            kf.PackedBatchNormalization(**BATCH),
            kf.FusedLayerNormalization(**NORM),
            layers.Dense(5),
        ],
    ),
    "norm over the image": lambda: (
        [nn.LayerNorm((3, 3, 3))],
        [layers.LayerNormalization([1, 2, 3], **NORM)],
    ),
    "permuted by hand": lambda: (
        [nn.Flatten(), nn.Linear(27, 5)],
        [layers.Permute((3, 1, 2)), layers.Flatten(), layers.Dense(5)],
    ),
    "pooled": lambda: (
        [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5)],
        [layers.GlobalAveragePooling2D(keepdims=True), layers.Flatten(), layers.Dense(5)],
    ),
    "back to an image": lambda: (
        [nn.Flatten(), nn.Linear(27, 12), nn.Unflatten(1, (3, 2, 2)), nn.ConvTranspose2d(3, 1, 2)],
        [
            layers.Flatten(),
            layers.Dense(12),
            layers.Reshape((2, 2, 3)),
            layers.Conv2DTranspose(1, 2),
        ],
    ),
}


def both_sides(name):
    theirs, ours = CASES[name]()
    net = random_values(nn.Sequential(nn.Conv2d(2, 3, 2), *theirs))
    return net, stack(X.shape[1:], layers.Conv2D(3, 2), *ours)


def run(net):
    return net(torch.tensor(X).movedim(-1, 1)).movedim(1, -1).detach().numpy()


@pytest.mark.parametrize("name", CASES)
def test_in_and_out(name):
    net, model = both_sides(name)
    kf.load_weights(model, net.state_dict())
    assert_close(model(X), run(net))
    model = scramble(both_sides(name)[1], 1)
    modules = (key for key, module in net.named_children() if module.state_dict())
    names = dict(zip(modules, (layer.name for layer in model.layers if layer.weights)))
    net.load_state_dict(tensors(kf.to_state_dict(model, names)))
    assert_close(model(X), run(net))


def test_a_flattened_image_beside_other_features():
    net = random_values(nn.ModuleDict({"conv": nn.Conv2d(2, 3, 2), "fc": nn.Linear(29, 5)}))
    inputs, extra = [keras.Input(X.shape[1:]), keras.Input((2,))], array((2, 2))
    flat = layers.Flatten()(layers.Conv2D(3, 2, name="conv")(inputs[0]))
    model = keras.Model(inputs, layers.Dense(5, name="fc")(layers.Concatenate()([inputs[1], flat])))
    kf.load_weights(model, net.state_dict())
    features = net.conv(torch.tensor(X).movedim(-1, 1)).flatten(1)
    assert_close(
        model([X, extra]), net.fc(torch.cat([torch.tensor(extra), features], 1)).detach().numpy()
    )


def test_where_the_graph_does_not_tell_it_is_refused():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = layers.Conv2D(3, 2), layers.Dense(5)

        def call(self, x):
            return self.fc(keras.ops.reshape(self.conv(x), (-1, 27)))

    net, model = both_sides("flatten")[0], Net()
    model(X)
    refused(model, net.state_dict(), 'flatten="channels_first"')
    with pytest.raises(kf.CheckpointError, match="flatten"):
        kf.to_state_dict(model)
    kf.load_weights(model, net.state_dict(), flatten="channels_first")
    assert_close(model(X), run(net))
