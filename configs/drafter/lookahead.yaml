_target_: drafters.LookaheadDrafter
window: 7
n: 5
guesses: 7
from_prompt: false
