# What `gate._target_=` selects when no named gate is given. +gate.NAME= passes an argument.
_target_: ???
width: 8
