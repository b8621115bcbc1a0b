"""The one door to PyTorch's private interfaces. `patches` lists whatever is replaced, and `probe` checks the rest."""

from offplan._torch.autograd import *  # noqa: F403
from offplan._torch.modes import *  # noqa: F403
from offplan._torch.modules import *  # noqa: F403
from offplan._torch.probe import *  # noqa: F403
from offplan._torch.tensors import *  # noqa: F403
