import { FastCheck as fc } from "effect"
import { expect, it } from "vitest"
import { Ticket } from "../../src/core/model.js"
import { WaitQueue } from "../../src/core/WaitQueue.js"

it("agrees with a plain array on who is oldest and whose deadline is first", () => {
  const operation = fc.tuple(fc.nat(2), fc.oneof(fc.constant(50), fc.nat(100)))
  const agrees = (operations) => {
    const queue = new WaitQueue(50)
    const model = []
    operations.forEach(([kind, number], now) => {
      if (kind > 0) {
        model.push(Object.assign(new Ticket(number, undefined, true, undefined), { since: now }))
        queue.add(model.at(-1))
      } else if (model.length > 0) {
        queue.remove(model.splice(number % model.length, 1)[0])
      }
      expect(queue.oldest).toBe(model[0])
      expect(queue.mostUrgent?.deadline ?? Infinity).toBe(Math.min(...model.map((ticket) => ticket.deadline)))
      expect([queue.size, [...queue].length]).toEqual([model.length, model.length])
    })
  }
  fc.assert(fc.property(fc.array(operation, { maxLength: 200, size: "max" }), agrees), { seed: 1, numRuns: 100 })
})
