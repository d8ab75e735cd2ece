"""Any other decoder that mlx-lm loads: its own forward pass, with our projections swapped in."""

from specdec.target.generic.network import GenericNetwork
