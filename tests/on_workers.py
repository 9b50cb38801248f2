"""Trains in forked or spawned processes, and saves what the calling one then knows."""

import json
import sys
from pathlib import Path

from support import make, trainer

if __name__ == "__main__":
    model, data = make("sac")
    fitted = trainer(60, devices=2, strategy=sys.argv[1])
    fitted.fit(model, data)
    fitted.save_checkpoint("agent.ckpt")
    reported = fitted.test(model, data, verbose=False)[0]["test/return"]
    known = {"env_steps": model.env_steps, "updates": model.updates, "global_step": fitted.global_step}
    known |= {"splits": list(model.scores), "return": model.summary("test")["return"], "reported": reported}
    Path("caller.json").write_text(json.dumps(known))
