"""What verifying and drafting cost. Reading a table needs no MLX; measuring one does."""

from specdec.costs.table import CostTable
