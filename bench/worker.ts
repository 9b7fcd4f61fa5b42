// One contender in a process of its own. Each message asks for a round of that many milliseconds.
import { once } from "node:events"
import { Effect } from "effect"
import { closedLoop } from "./measure.js"
import type { Contender, Work } from "./Work.js"

const [name, version, work] = JSON.parse(process.argv[2]!) as [string, number, Work]
const { contenders }: { contenders: Record<string, Contender> } = await import(
  work.shop ? "./shop/contenders.js" : work.through ? "./promisePools.js" : `./effect${version}/contenders.js`
)
const nextRequest = Effect.promise(async () => (await once(process, "message"))[0] as number)
process.once("disconnect", () => process.exit())

await Effect.gen(function* () {
  const operation = yield* contenders[name]!(work)
  process.send!("ready")
  while (true) process.send!(yield* closedLoop(operation, work.callers, yield* nextRequest))
}).pipe(Effect.scoped, Effect.runPromise)
