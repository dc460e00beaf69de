"""What a collective must give on a topology, worked out with NumPy."""

import torch


def contributions(size, count, dtype, seed=0):
    """One row for each rank, of such mixed sizes that any other order of sums would show."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(size, count, generator=generator)
    return (values * 2.0 ** torch.randint(-8, 8, (size, count), generator=generator)).to(dtype)


def promised_sum(pods, inputs):
    """Sums the rows of `inputs` in the fixed tree, for ranks nested as pods of hosts."""

    def neighbours(values):
        while len(values) > 1:
            pairs = [values[start : start + 2] for start in range(0, len(values), 2)]
            values = [pair[0] + pair[1] if len(pair) == 2 else pair[0] for pair in pairs]
        return values[0]

    rows = inputs.float().numpy()
    total = neighbours(
        [neighbours([neighbours([rows[r] for r in h]) for h in pod]) for pod in pods]
    )
    return torch.from_numpy(total).to(inputs.dtype)
