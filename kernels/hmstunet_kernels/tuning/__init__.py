"""The device checks every plan, races the right ones, and chooses. `tune` is the way in."""
