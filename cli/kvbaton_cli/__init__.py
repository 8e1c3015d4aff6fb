"""The `kvbaton` command. It imports each service lazily, so only workers load torch.

`main` lists the commands, `completions` is a client of the API, and `ray_serve` is the application
for Ray Serve. Users name those three modules, so they stay where they are.
"""
