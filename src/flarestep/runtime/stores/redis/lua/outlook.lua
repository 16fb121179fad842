local run = find(argument())
if not run or is_finished(run.state) then
  return reply(false)
end
local is_cancelling = run.ending == CANCELLING
return reply({ run.pausing, is_cancelling, run.ending and not is_cancelling, unread_events(run.id, true) })
