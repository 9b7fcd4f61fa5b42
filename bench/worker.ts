// One contender in a process of its own. Each message asks for a round of that many milliseconds.
import { Effect } from "effect"
import { type ContenderName, contenders, type Work } from "./contenders.js"
import { closedLoop } from "./measure.js"

const [name, work] = JSON.parse(process.argv[2]!) as [ContenderName, Work]
const nextRequest = Effect.async<number>(
  (resume) => void process.once("message", (millis) => resume(Effect.succeed(millis as number)))
)
process.once("disconnect", () => process.exit())

await Effect.gen(function* () {
  const operation = yield* contenders[name](work)
  process.send!("ready")
  while (true) process.send!(yield* closedLoop(operation, work.callers, yield* nextRequest))
}).pipe(Effect.scoped, Effect.runPromise)
