_target_: drafters.AssistantDrafter
path: ${target.path}-assistant
weights: stored
ahead: 1
