# What `drafter._target_=` selects when no named drafter is given. +drafter.NAME= passes an argument.
_target_: ???
