init: null
data: data
val_data: null
seed: 0
steps: 5
schedule_steps: 5
batch_size: 2
accumulate: 1
workers: null
threads: 1
precision: fp32
plain: false
compile: null
deterministic: false
cache_dir: ~/.cache/steadyloop
save_every: 100
save_minutes: 0
max_hours: 0
validate_every: 1000
log_every: 1
log_with: []
keep: 1
epochs: null
graphs: true
sync_batch_norm: true
timeout_minutes: 120.0
built_in: photos
tile: 0
stream: false
stream_window: 5000
structure: {sigma: 1.5, sigma_512: 2.5, detector: null, wireframes: null}
size: 32
upsampler: {width: 2}
schedule: {lr: 0.005, warmup: 0, decay: constant, floor: 0.0, every: 100000, factor: 0.5}
