init: null
data: null
val_data: null
seed: 0
steps: 48
schedule_steps: 160
batch_size: 8
accumulate: 1
workers: null
threads: 1
precision: fp32
plain: false
compile: null
deterministic: false
cache_dir: ~/.cache/steadyloop
save_every: 20000
save_minutes: 0
max_hours: 0
validate_every: 1000
log_every: 1
log_with: []
keep: 1
test_data: null
group_by: null
epochs: 2
graphs: true
sync_batch_norm: true
timeout_minutes: 120.0
restarts: 0
skip_bad_steps: 0
auto_accumulate: false
env: Pendulum-v1
env_kwargs: {}
envs: 2
native: false
observe: []
actions: null
image_size: 84
episode_limit: 20
timeout: 60
network:
  hidden: [8]
  memory: gru
  memory_size: 8
  last_action: false
  last_reward: false
  encoder: null
  auxiliary_loss: null
  pixel_features: 256
  log_std: 0.0
  normalise_observations: true
  normalise_rewards: true
losses: {ppo: 1.0}
expert: null
teacher_forcing: []
stop: {'on': val, metric: reward, at_least: null, at_most: null}
stages:
  critic:
    steps: 32
    losses: {value: 1.0}
    teacher_forcing: []
    stop: {'on': val, metric: reward, at_least: null, at_most: null}
    lr: null
    envs: null
    rollout_steps: null
    batch_size: null
    epochs: null
    demonstration_epochs: null
    gamma: null
    gae_lambda: null
    clip: null
    value_weight: null
    entropy_weight: null
    clip_norm: null
    save_every: null
    validate_every: null
    log_every: null
schedule: {lr: 0.01, warmup: 1, decay: linear, floor: 0.0, every: 100000, factor: 0.5}
rollout_steps: 8
demonstration_epochs: 1
gamma: 0.99
gae_lambda: 0.95
clip: 0.2
clip_decay: false
clip_values: false
normalise_advantages: true
value_weight: 0.5
entropy_weight: 0.01
auxiliary_weight: 1.0
clip_norm: 0.5
tasks: 2
val_tasks: 2
greedy: false
test_every: 0
test_expert: false
pictures: 0
spaces:
  inputs:
    observation:
      kind: vector
      path: []
      shape: [3]
      sizes: []
      starts: []
      channels_first: false
  actions: 1
  first_action: 0
  action_shape: [1]
  low: [-2.0]
  high: [2.0]
  masked: false
  action_dtype: null
  action_parts: []
