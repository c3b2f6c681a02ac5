# The room of AllenAct's tutorial, with its three actions. The aim is the shortest way to the goal.
env: MiniGrid-Empty-Random-5x5-v0
observe: [image, direction]
actions: 3
steps: 30000
epochs: 4
# A steep discount makes a wasted turn matter, and the entropy keeps the shorter way in reach.
gamma: 0.9
entropy_weight: 0.3
greedy: true
val_tasks: 32
validate_every: 25000
