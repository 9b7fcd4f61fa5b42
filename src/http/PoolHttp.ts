export { middleware, orUnavailable } from "./unavailable.js"
export { type Authorization, diagnosis, readiness, stats, statusPage } from "./routes.js"
