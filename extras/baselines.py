"""train.py with more choices for --method: those of extras/methods/.

torchrun -m extras.baselines --method ewc --order clevr,gqa,vizwiz,aqua,vqaab
"""

import train
from extras.methods.alasso import ALASSO
from extras.methods.dkd_like import DKDLike
from extras.methods.ecd import ECD
from extras.methods.ewc import EWC
from extras.methods.frozen import Frozen
from extras.methods.irg import IRG
from extras.methods.lora import LoRA
from extras.methods.mbp_like import MBPLike
from extras.methods.replay import Replay
from extras.methods.scd_plus import SCDPlus

METHODS = (EWC, ALASSO, IRG, ECD, DKDLike, MBPLike, Frozen, Replay, LoRA, SCDPlus)

if __name__ == "__main__":
    train.main(*METHODS)
