"""The main module of a process that a script spawns under `tp-layers run`.

`multiprocessing` runs the parent's main module again in such a child. Megatron spawns one to write
checkpoints. It must prepare Megatron as its parent did before it runs the script.
"""

if __name__ == "__mp_main__":
    from tp_layers.recipes.run_patched import run_in_child

    run_in_child(globals())
