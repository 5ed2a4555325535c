"""train.py with more choices for --method: the competitors of the paper's Table 1, and scd-plus.

torchrun -m extras.baselines --method ewc --order clevr,gqa,vizwiz,aqua,vqaab
"""

import train
from extras.relation_penalties import ECD, IRG, DKDLike, MBPLike
from extras.scd_plus import SCDPlus
from extras.weight_penalties import ALASSO, EWC

METHODS = (EWC, ALASSO, IRG, ECD, DKDLike, MBPLike, SCDPlus)

if __name__ == "__main__":
    train.main(*METHODS)
