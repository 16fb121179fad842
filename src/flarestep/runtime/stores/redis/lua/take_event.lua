local signal, run = hold()
if not run then
  return reply({ signal, false })
end
local key, row, marks, event_type, wake_at = argument(), argument(), argument(), argument(), tonumber(argument())
local stored = call('HGET', prefix .. 'steps:' .. run.id, key)
if stored and stored:sub(1, 1) == DONE then
  return reply({ signal, stored })
end

-- A row starts with its progress and the time it ended, and its data is last.
local function done_with(data)
  return DONE .. ',' .. digits(now) .. ',' .. row:match('^%d,[^,]*,([^,]*,[^,]*,[^,]*,[^,]*,%d,%d,)') .. data
end

local events, buffered = prefix .. 'events:' .. run.id, prefix .. 'buffered:' .. run.id
local first, last = buffered_range(run.id, event_type)
local event, event_id = unpack(call('HMGET', events, event_field(first, event_type), label_field(first, event_type)))
local comma = event and event:find(',', 1, true)
if event and tonumber(event:sub(1, comma - 1)) <= wake_at then
  row = done_with('=' .. event:sub(comma + 1))
  call('HDEL', events, event_field(first, event_type), label_field(first, event_type))
  if event_id and event_id ~= '' then
    call('RPUSH', prefix .. 'taken:' .. run.id, id_field(event_type, event_id))
  end
  if first == last then
    call('HDEL', buffered, event_type)
  else
    call('HSET', buffered, event_type, digits(first + 1) .. ',' .. digits(last))
  end
elseif wake_at <= now then
  row = done_with('')
end
if row ~= stored then
  write_step(run, key, row, marks)
end
return reply({ signal, row })
