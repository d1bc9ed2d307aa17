"""All workloads, by their keys."""

import glm
import luke
import ocr
import vit

WORKLOADS = glm.WORKLOADS | ocr.WORKLOADS | luke.WORKLOADS | vit.WORKLOADS
