import digits
import numpy as np
import pytest

from chankit.gpu import get_device
from chankit.testing import checked_device
from tests.gpu.conftest import real_gpu


def numpy_step(weights, images, labels):
    """One step of the same training, in double precision. Returns the loss."""
    w1, b1, w2, b2 = weights.values()
    hidden = np.maximum(images @ w1 + b1, 0)
    chances = np.exp(hidden @ w2 + b2)
    chances /= chances.sum(axis=1, keepdims=True)
    wanted = np.eye(digits.DIGITS)[labels]
    outer = (chances - wanted) / len(labels)
    inner = outer @ w2.T * (hidden > 0)
    gradients = images.T @ inner, inner.sum(axis=0), hidden.T @ outer, outer.sum(axis=0)
    for array, gradient in zip(weights.values(), gradients, strict=True):
        array -= digits.RATE * gradient
    return -np.log((chances * wanted).sum(axis=1)).mean()


def numpy_training(batches):
    weights = {name: array.astype(float) for name, array in digits.initial_weights().items()}
    return weights, [numpy_step(weights, *batch) for batch in batches]


@pytest.mark.parametrize(
    "open_device",
    [
        pytest.param(lambda: get_device("cpu"), id="cpu"),
        pytest.param(checked_device, id="checked", marks=pytest.mark.heavy),
        pytest.param(real_gpu, id="cuda", marks=pytest.mark.cuda),
    ],
)
def test_it_learns_as_numpy_does(open_device):
    pytest.importorskip("sklearn")  # A bare GPU machine may lack it.
    device = open_device()
    training, (images, labels) = digits.load()
    weights, losses = digits.train(device)
    _, expected = numpy_training(digits.batches(*training, digits.EPOCHS))
    np.testing.assert_allclose(losses, expected, rtol=1e-2, atol=1e-3)
    np.testing.assert_allclose(losses[:28], expected[:28], rtol=1e-4)
    with digits.classifier(weights, device) as classify:
        assert (classify(images) == labels).mean() > 0.9


def test_the_weights_stay_on_the_device():
    device = get_device("cpu")
    (images, labels), _ = digits.load()
    with digits.trainer(device) as step:
        step.run(images[:50], labels[:50])
        before = device.stats()
        step.run(images[:50], labels[:50])
        after = device.stats()
    assert (after.uploads - before.uploads, after.downloads - before.downloads) == (2, 1)


def test_every_kernel_builds_for_cuda_and_agrees_in_its_simulator():
    pytest.importorskip("numba_cuda")
    from tests.gpu.without_gpu import simulated

    (images, labels), _ = digits.load()
    weights, (expected,) = numpy_training([(images[:3], labels[:3])])
    with digits.trainer(simulated) as step:
        assert step.run(images[:3], labels[:3]) == pytest.approx([expected], rel=1e-5)
    for name, array in weights.items():
        np.testing.assert_allclose(step.scope[name], array, atol=1e-5)


def test_main_reports_loss_and_accuracy(capsys):
    digits.main()
    *epochs, verdict = capsys.readouterr().out.splitlines()
    assert len(epochs) == digits.EPOCHS
    assert float(verdict.partition("%")[0]) > 90
