# What `accept._target_=` selects when no named rule is given. +accept.NAME= passes an argument.
_target_: ???
