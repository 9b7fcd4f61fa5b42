export { statusHandler, type StatusOptions, type StatusRequest } from "../statusHandler.js"
