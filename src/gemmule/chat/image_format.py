"""What stands for an image in each family's prompts."""

from dataclasses import dataclass

from gemmule.core.errors import PromptError
from gemmule.core.spec import ImageSetup
from gemmule.core.step import EMBEDDED
from gemmule.media.views import Grid
from gemmule.tokenizer.base import Tokenizer

# Text, in which control tokens count, or ids. Text stays text until the whole prompt is known, since tokens may span
# the seam: a newline before Gemma 3's image joins the two that the image brings.
Fragment = str | list[int]

_MARKERS = {"gemma3": "<start_of_image>", "gemma4": "<|image|>"}


@dataclass(frozen=True)
class ImageFormat:
    setup: ImageSetup
    view_tokens: int
    tokenizer: Tokenizer
    model: str

    @property
    def marker(self) -> str:
        """What a template writes, and a raw prompt may hold, where an image goes."""
        return _MARKERS.get(self.setup.style, "<image>")

    @property
    def slot_token(self) -> int | None:
        piece = "<image_soft_token>" if self.setup.style == "gemma3" else self.marker
        return self.tokenizer.token_id(piece) if self.setup.slot_token is None else self.setup.slot_token

    def fragments(self, grid: Grid) -> list[Fragment]:
        slots = [EMBEDDED] * (grid.tokens or self.view_tokens)
        if self.setup.style == "gemma4":
            return [[self._id("<|image>", self.setup.begin_token), *slots, self._id("<image|>", self.setup.end_token)]]
        if self.setup.style == "paligemma":
            return [slots]
        if self.setup.style == "gemma3":
            begin, end = self._id(self.marker, self.setup.begin_token), self._id("<end_of_image>", self.setup.end_token)
            view: list[Fragment] = ["\n\n", [begin, *slots, end], "\n\n"]
            if grid.views == 1:
                return view
            crops = [part for _ in range(grid.views - 1) for part in (" ", *view)][1:]
            return ["Here is the original image ", *view, " and here are some crops to help you see better ", *crops]
        around = [self._id("<fake_token_around_image>")]
        tiles: list[Fragment] = []
        for row in range(1, grid.rows + 1):
            for column in range(1, grid.columns + 1):
                tiles += [around, f"<row_{row}_col_{column}>", slots]
            tiles.append("\n\n" if row == grid.rows else "\n")
        return [*tiles, around, "<global-img>", slots, around]

    def _id(self, piece: str, configured: int | None = None) -> int:
        token = self.tokenizer.token_id(piece)
        if (token := configured if token is None else token) is None:
            raise PromptError(f"The tokenizer of {self.model} lacks {piece}, which images need. Use the model's own.")
        return token
