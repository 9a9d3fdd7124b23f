-- A queue's dead letters: a queue of its own, which takes in what that one has buried.

function kind.expire()
  while has_time() do
    local packed = R('LPOP', PARENT .. 'buried')
    if not packed then
      local queue = unpack_(parent[2] or parent[3] or parent[4])
      if queue.closed and (queue.reason or is_drained(queue)) then
        S.closed, S.reason = true, S.reason or queue.reason
      end
      return
    end
    spend(1)
    append(unpack(unpack_(packed)))
  end
end
