local _, run = hold()
if not run then
  return reply(LOST)
end
local cause, state, wake_at, holds = argument(), argument(), tonumber(argument()), argument()
local build, event_types = argument(), list_argument()

cause = cause ~= '' and cause or state == 'blocked' and UNKNOWN_CAUSE
if cause ~= run.cause then
  set_cause(run, cause)
end

local builds = build ~= '' and (run.builds or '')
if builds then
  builds = builds:find(build, 1, true) and builds or (builds .. build):sub(-BUILDS_LENGTH)
  call('HSET', run.key, 'builds', builds)
elseif run.builds then
  call('HDEL', run.key, 'builds')
end

local function has_reason_to_run()
  for _, event_type in ipairs(event_types) do
    if call('HEXISTS', prefix .. 'buffered:' .. run.id, event_type) == 1 then
      return true
    end
  end
  return state == 'queued' and not wake_at or run.ending and call('HEXISTS', run.key, 'ending_unseen') == 1
end

if run.pausing then
  call('HDEL', run.key, 'pausing')
  move(run, 'paused', nil, 'holds', holds)
elseif has_reason_to_run() then
  queue(run)
else
  move(run, state, wake_at, 'holds', holds)
  for _, event_type in ipairs(event_types) do
    call('SADD', prefix .. 'awaited:' .. run.id, event_type)
  end
  if wake_at then
    announce(WORK)
  end
  if state == 'blocked' then
    announce(run.id)
  end
  if builds then
    call('ZADD', prefix .. 'blocked:' .. run.workflow, '0', builds .. ' ' .. run.place)
    announce(BLOCKED)
  end
end
return reply(GO)
