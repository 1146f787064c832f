"""tp-layers inside Megatron. cli/ imports patch/, which imports compat/."""
