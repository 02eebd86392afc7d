"""What `init` tells its user, on the terminal and as comments in the files."""

from typing import NamedTuple


class Note(NamedTuple):
    text: str
    todo: bool = False
    """Only the user can know this. Otherwise it is a guess, which the user should check."""

    def __str__(self) -> str:
        # It quotes names from the user's files, and must stay one line of a comment.
        printable = "".join(each if each.isprintable() else " " for each in self.text)
        return f"{'TODO' if self.todo else 'Guessed'}: {printable}."
