local signal, run = hold()
local cause, state, output, failure = argument(), argument(), argument(), argument()
local retention, event_type_for_parent = tonumber(argument()), argument()
if not run or run.ending == CANCELLING and state ~= 'cancelled' then
  return reply(signal)
end
create_runs()
if state ~= 'failed' or call('HEXISTS', run.key, 'undone') == 1 then
  put_back(run)
end
end_run(run, state, output, failure, retention, event_type_for_parent, cause)
if run.has_starts and state ~= 'failed' then
  start_for_unread(run)
end
return reply(GO)
