import specdec
from streak import StreakGate

specdec.check_gate(StreakGate(width=6))
