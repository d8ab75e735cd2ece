_target_: drafters.RestDrafter
corpus: null # a prompt file
column: null # the field that has the text, if it is not the prompt
nodes: 64
depth: 10
