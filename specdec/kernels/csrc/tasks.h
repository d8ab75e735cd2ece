// Queues work on MLX's stream thread. MLX's own way, `CommandEncoder::dispatch`, has three faults.
//
// MLX counts every tenth task in and out, and `Scheduler::wait_for_capacity` sleeps until the count
// falls. It keeps a task's exception in the stream, and throws it from the next wait on that stream
// or from the main thread's next attempt to queue a task, wherever that is.
//
// 1. A throw between counting a task and queueing it leaves the count too high for good, so that
//    MLX comes to wait for a task that does not exist.
// 2. A throw halfway through an operation leaves it to be run again, on an input that it may have
//    overwritten.
// 3. The wake-up is inline, and goes through a table in the C++ library's headers. Unless the
//    compiler makes MLX and this module share that table, as GCC 12 does, MLX is never woken.
#pragma once

#include <functional>

#include "mlx/stream.h"

namespace specdec {

// `task` may throw a std::exception. This may throw an earlier task's.
void queue_task(mlx::core::Stream stream, std::function<void()> task);

}  // namespace specdec
