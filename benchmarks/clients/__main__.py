from harness import main

from clients.evaluation import lm_eval
from clients.load import guidellm

main(lm_eval, guidellm)
