import pytest
import torch

from hmstunet import DMCountLoss
from tests.support.accuracy import assert_same_bits, golden


def batch():
    density = torch.rand(3, 1, 6, 8, requires_grad=True)
    return density, [torch.rand(n, 2) * torch.tensor([64, 48]) for n in (12, 0, 5)]


def terms_and_gradient(loss, density, *arguments, **options):
    terms = loss(density, *arguments, **options)
    return [*terms, *torch.autograd.grad(terms.total, density)]


def test_transport_gradient_and_cost_are_dm_counts(target):
    g = golden("transport", target.device)
    inputs = g["density"].requires_grad_(), g["points"], g["offsets"]
    *_, cost, _, gradient = terms_and_gradient(DMCountLoss(1, 0, backend="fused"), *inputs)
    gradient -= terms_and_gradient(DMCountLoss(0, 0), *inputs)[-1]
    torch.testing.assert_close(cost, g["cost"].sum())
    assert (gradient - g["grad_density"]).norm() <= 3e-5 * g["grad_density"].norm()


def test_count_and_variation_by_hand():
    density = torch.tensor([[[[1.0, 3.0]]], [[[0.5, 0.0]]]])
    terms = DMCountLoss()(density, [torch.tensor([[2.0, 2.0], [7.9, 5.0]]), torch.empty(0, 2)])
    assert terms.count == pytest.approx((2 + 0.5) / 2)
    assert terms.variation == pytest.approx(2 * (0.75 + 0.75) / 2)
    assert terms.total == pytest.approx(terms.count + 0.1 * terms.variation)


def test_the_far_edge_is_in_the_last_cell_and_beyond_it_is_in_none():
    density, loss = torch.tensor([[[[0.0, 1.0]]]]), DMCountLoss()
    assert loss(density, [torch.tensor([[16.0, 8.0]])]).variation == pytest.approx(0, abs=1e-5)
    assert loss(density, [torch.tensor([[17.0, 4.0]])]).variation == pytest.approx(1, abs=1e-5)


def test_an_image_with_no_points_gets_the_count_term_alone():
    gradient = terms_and_gradient(DMCountLoss(), *batch())[-1]
    torch.testing.assert_close(gradient[1], torch.full_like(gradient[1], 1 / 3))


def test_packed_points_with_spare_rows():
    density, points = batch()
    packed = torch.cat([*points, torch.full((9, 2), torch.nan), torch.ones(3, 2)])
    assert_same_bits(
        terms_and_gradient(DMCountLoss(), density, packed, torch.tensor([0, 12, 12, 17])),
        terms_and_gradient(DMCountLoss(), density, points),
    )


def test_parts_of_a_batch_add_up():
    (density, points), loss = batch(), DMCountLoss()
    parts = [loss(density[part], points[part], batch_size=3) for part in (slice(2), slice(2, 3))]
    sums = [sum(terms) for terms in zip(*parts, strict=True)]
    torch.testing.assert_close(
        [*sums, *torch.autograd.grad(sums[0], density)], terms_and_gradient(loss, density, points)
    )


def test_autocast_changes_nothing():
    inputs = batch()
    with torch.autocast("cpu", torch.bfloat16):
        results = terms_and_gradient(DMCountLoss(backend="reference"), *inputs)
    assert_same_bits(results, terms_and_gradient(DMCountLoss(backend="reference"), *inputs))


def test_a_dead_map_gives_a_finite_gradient():
    density, points = batch()
    assert all(x.isfinite().all() for x in terms_and_gradient(DMCountLoss(), density * 0, points))


def test_compiles_once_for_any_number_of_points(compile_once):
    (density, _), loss = batch(), DMCountLoss()
    compiled = compile_once(loss)
    for offsets in ([0, 12, 12, 17], [0, 0, 30, 41]):
        inputs = density, torch.rand(offsets[-1], 2) * 48, torch.tensor(offsets)
        torch.testing.assert_close(
            terms_and_gradient(compiled, *inputs), terms_and_gradient(loss, *inputs)
        )


@pytest.mark.parametrize(
    ("density", "points", "message"),
    [
        (torch.ones(1, 4, 4), [torch.ones(1, 2)], "density must have shape"),
        (torch.ones(2, 1, 4, 4), [torch.ones(1, 2)], "points has 1 images"),
        (torch.ones(1, 1, 4, 4), [torch.ones(2, 3)], r"points\[0\] must be \[N, 2\]"),
        (torch.ones(1, 1, 4, 4), torch.ones(1, 2), "or have offsets"),
    ],
)
def test_bad_input(density, points, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DMCountLoss()(density, points)
