local limit, usual_retention, failed_retention = tonumber(argument()), tonumber(argument()), tonumber(argument())

-- One more than the limit tells whether more remain.
local expired = {}
local function collect(key, before)
  local wanted = digits(limit + 1 - #expired)
  for _, place in ipairs(call('ZRANGEBYSCORE', prefix .. key, '-inf', '(' .. digits(before), 'LIMIT', '0', wanted)) do
    expired[#expired + 1] = place
  end
end
collect('expiry', now)
collect('ended:complete', now - usual_retention)
collect('ended:failed', now - failed_retention)
collect('ended:cancelled', now - usual_retention)

local function has(run, field)
  return call('HEXISTS', run.key, field) == 1
end

-- The run that started this one, and whether it also awaits it. A later one only has the same id.
local function find_starter(run)
  local parent, id = find_parent(run), call('HGET', run.key, 'starter')
  local starter = parent or id and find(id)
  local began_at = starter and tonumber(call('HGET', starter.key, 'began_at'))
  if began_at and began_at > tonumber(run.place:sub(1, TIME_DIGITS)) then -- an earlier generation started it
    return false
  end
  return starter and sequence_at(starter.place) < sequence_at(run.place) and starter, parent and true
end

-- A starter that has been restarted will dispatch the run again, and must then find that it exists.
local function is_needed_by(starter, is_awaited)
  local may_go_on = not is_finished(starter.state) or starter.state == 'failed' and not has(starter, 'undone')
  return may_go_on and (is_awaited or has(starter, 'restart_token'))
end

local swept_at = tonumber(call('HGET', meta, 'swept_at'))
local deleted, highest_epoch = {}, tonumber(call('HGET', meta, 'retired_epoch')) or 0
for index = 1, math.min(limit, #expired) do
  local run = find(id_at(expired[index]))
  local starter, is_awaited = find_starter(run)
  forget_expiry(run)
  if starter and is_needed_by(starter, is_awaited) then
    local age = math.max(now - tonumber(call('HGET', run.key, 'updated_at')), 0)
    call('ZADD', prefix .. 'expiry', digits(now + math.min(age, LONGEST_REPRIEVE)), run.place)
  else
    if starter then
      call('HSET', starter.key, 'child_pruned', '1')
    end
    delete_history(run.id)
    for _, key in ipairs(call('SMEMBERS', prefix .. 'owned:' .. run.id)) do
      clear_cell(key)
    end
    set_cause(run, false)
    index_tags(call('HGET', run.key, 'tags') or '', run.place, false)
    call('UNLINK', run.key, prefix .. 'envelope:' .. run.id)
    call('ZREM', state_key(run.state, run.workflow), run.place)
    if call('HINCRBY', prefix .. 'workflows', run.workflow, '-1') == 0 then
      call('HDEL', prefix .. 'workflows', run.workflow)
    end
    if swept_at and swept_at >= now - SWEEPER_PATIENCE then
      call('SADD', prefix .. 'pruned', run.id)
    end
    highest_epoch = math.max(highest_epoch, tonumber(run.epoch) or 0)
    deleted[#deleted + 1] = run.id
  end
end
if deleted[1] then
  call('HSET', meta, 'retired_epoch', digits(highest_epoch))
end
return reply({ deleted, #expired > limit and 1 or 0 })
