"""What a run says when its random numbers are not the card's."""

from gputwin._pytorch.errors import caveat, users_place


def note_other_numbers(source: str) -> None:
    caveat(
        f"The random numbers of {source} at {users_place()} follow the seed, "
        "but are not the ones that a GPU draws"
    )


def note_shifted_numbers(source: str) -> None:
    caveat(
        f"After {source} at {users_place()}, the generator's offset is not a GPU's, "
        "so neither are the random numbers until the next seed"
    )
