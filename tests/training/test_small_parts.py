"""The optimiser and the initial weights of the overlay `small`."""

import torch

from monai_ext.training.muon import Muon
from monai_ext.workflows import build_autoencoder, from_preset


def test_muon_steps_a_kernel_along_its_gradients_singular_vectors_and_the_rest_as_adam():
    kernel, bias, twin = (torch.nn.Parameter(torch.zeros(shape)) for shape in ([8, 4, 3, 3, 3], [8], [8]))
    left, _, right = torch.linalg.svd(torch.randn(8, 108), full_matrices=False)
    kernel.grad = (left * torch.logspace(0, -2, 8) @ right).view_as(kernel)
    bias.grad = twin.grad = torch.randn(8)
    Muon([kernel, bias], lr=1).step()
    torch.optim.Adam([twin], lr=1).step()
    torch.testing.assert_close(bias, twin)
    along = -left.T @ kernel.detach().flatten(1) @ right.T / (0.2 * 108**0.5)
    torch.testing.assert_close(along, along.diag().diag(), atol=1e-2, rtol=0)
    assert along.diag().min() > 0.65 and along.diag().max() < 1.25


def test_the_autoencoder_starts_as_good_as_a_pca_of_its_size_whatever_the_padding():
    network = build_autoencoder(from_preset("laptop_autoencoder"), quick_start=True)
    image = torch.randn(1, 1, 48, 48, 48)
    for axis in (2, 3, 4):
        image = image + 0.8 * image.roll(1, axis) + 0.5 * image.roll(2, axis)
    image = 0.4 + 0.2 * image / image.std()
    blocks = image[0, 0].unfold(0, 4, 4).unfold(1, 4, 4).unfold(2, 4, 4).reshape(-1, 64)
    lost_by_pca = torch.linalg.eigvalsh(blocks.T.cov())[: 64 - network.latent_channels].sum() / 64
    with torch.no_grad():
        alone = network.reconstruct(image)
        padded = network.reconstruct(torch.nn.functional.pad(image, [0, 0, 0, 0, 0, 48]))[:, :, :48]
    assert (alone - image).square().mean() < 1.3 * lost_by_pca
    assert (padded - alone).abs().mean() < 2e-3
