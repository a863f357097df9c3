#!/usr/bin/env bash
# Usage: fit.sh POINTS.csv FOLDER RATE
# Fits the slope of a line through the points, by gradient descent.
set -euo pipefail
awk -F, -v rate="$3" -v model="$2/slope.txt" '
  NR > 1 { x[NR] = $1; y[NR] = $2 }
  END {
    for (epoch = 1; epoch <= 5; epoch++) {
      error = 0
      for (i = 2; i <= NR; i++) { miss = slope * x[i] - y[i]; slope -= rate * miss * x[i]; error += miss * miss }
      print "epoch " epoch " error: " error
    }
    print slope >model
  }' "$1"
